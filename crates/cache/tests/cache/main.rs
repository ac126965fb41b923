mod disk;
mod pages;
mod simulation;
mod tiers;
