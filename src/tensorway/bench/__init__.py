"""The benchmarks that users can run, and the timing and figures that those in benchmarks/ share with them."""
