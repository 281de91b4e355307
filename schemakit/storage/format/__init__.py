"""What is stored: records of a state, and the writes that wait beside them."""
