"""A graph with what brings it nearer the exact GP: merged rows, knots and selected neighbours."""
