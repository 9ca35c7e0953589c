"""What is kept only so that copies of released samples go on working. New code uses none of it."""
