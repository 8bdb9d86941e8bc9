"""`sweep`: an estimate for each point of a grid."""
