"""How dense weights are spread over the job."""
