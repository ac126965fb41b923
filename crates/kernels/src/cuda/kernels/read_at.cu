// Turns each of `count` pairs of a row and a column into the bits of the value there, in the pair's first word.
KERNEL read_at(uint2* places, u32 count, const float* x, u32 rows, u32 width, u32 stride) {
    take_turn();
    const u32 index = grid_column();
    if (index >= count) return;
    const uint2 place = places[index];
    places[index].x = __float_as_uint(x[(u64)checked(place.x, rows) * stride + checked(place.y, width)]);
}
