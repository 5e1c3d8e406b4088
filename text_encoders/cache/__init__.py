"""What is kept between encodes: results and prepared weights on disk, prefixes in memory."""
