"""The end that writes: it compares, puts files together, gives them their names, and relays them."""
