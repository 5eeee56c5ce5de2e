"""The types of input that a harness can declare, and how their values are drawn and built."""
