"""What a plain loop's loss function reads from the code around it."""
