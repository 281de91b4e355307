"""What differs between providers: their replies, their histories and their clients."""
