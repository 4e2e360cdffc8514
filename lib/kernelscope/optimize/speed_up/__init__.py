"""`speed_up`: the changes that an expert would try, the search among them, and two slowdowns that warm timing hides."""
