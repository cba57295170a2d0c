"""The method, in three stages: read `covariance`, `whitener` and `refiner`, in that order."""
