"""gpushare's own HTTP routes and tables, for programs that were written against them."""
