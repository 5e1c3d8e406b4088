"""What is kept between encodes: results and prepared weights on disk, beginnings in memory."""
