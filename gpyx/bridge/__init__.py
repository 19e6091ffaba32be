"""What lets a gpyx kernel take over the likelihood and the predictions of an `ExactGP`."""
