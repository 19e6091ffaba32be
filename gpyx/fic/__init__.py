"""FIC and its relatives: approximations through a few inducing points."""
