"""What the streams are doing: one set of measurements for a function, a command and a Trainer callback."""
