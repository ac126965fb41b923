mod disk;
mod owners;
mod pages;
mod simulation;
mod snapshots;
mod tiers;
mod windows;
