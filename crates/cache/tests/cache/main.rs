mod disk;
mod owners;
mod pages;
mod simulation;
mod tiers;
mod windows;
