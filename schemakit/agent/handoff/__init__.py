"""A team whose agents pass one conversation between them. It is the agent loop, with another agent at each transfer."""
