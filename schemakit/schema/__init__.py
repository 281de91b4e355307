"""What a state is: its fields, their markers and reducers, and their stored form."""
