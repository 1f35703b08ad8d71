"""What runs the attacks: the pool of slots, its batches, candidates and the stage."""
