"""What contains a room. Each wall is a package with `CAPABILITIES` and a driver.

Only this package knows a wall's name. Code elsewhere asks `catalog` what a wall can do.
"""
