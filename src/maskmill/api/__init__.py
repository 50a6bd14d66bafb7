"""What a user calls and sees: `Study`, `maskmill.load`, and a running study's progress."""
