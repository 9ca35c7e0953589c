"""What an operator is: its declaration, its cases and bounds, its argument checks, and where samples are found."""
