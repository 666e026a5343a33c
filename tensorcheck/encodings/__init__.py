"""The ways in which stored bytes stand for values, other than as a plain dtype."""
