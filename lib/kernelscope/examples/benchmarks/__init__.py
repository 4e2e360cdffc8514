"""Each kernel and the tuner, beside its peers and a floor."""
