"""This package downloads data sets and models. No code outside it uses the network."""
