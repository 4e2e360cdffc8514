"""From a fault to a short program in plain torch that shows it."""
