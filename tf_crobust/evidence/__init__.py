"""What a figure rests on: witnesses, and a reading of them and of proofs that is their own."""
