"""Running our operators in place of the functions in which trainers compute log-probabilities and divergences."""
