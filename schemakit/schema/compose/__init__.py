"""Building one state out of several sources' fields."""
