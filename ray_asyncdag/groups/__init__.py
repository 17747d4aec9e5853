"""Many actors as one: pools, schedulers and worker groups, on the engine's public interface."""
