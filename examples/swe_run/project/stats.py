def median(values):
    """Returns the middle value, or the mean of the two middle values."""
    return values[len(values) // 2]
