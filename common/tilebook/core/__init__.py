"""What an operator is, where samples are found, and the one path that every call takes."""
