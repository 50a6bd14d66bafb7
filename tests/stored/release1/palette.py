COLOURS = ["red", "turquoise", "navy"]
