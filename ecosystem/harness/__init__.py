"""What the tests share: a server process, and models to run in it."""
