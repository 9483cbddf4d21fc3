"""What is particular to the libraries that models are built with. None of them is imported unasked."""
