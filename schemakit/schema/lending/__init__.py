"""Your code never holds the state's own values. It is lent copies, and what it changes in them is noticed."""
