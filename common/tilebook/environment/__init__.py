"""What this machine has, what is wrong with it, and the fix. Importing it loads neither torch nor pypto."""
