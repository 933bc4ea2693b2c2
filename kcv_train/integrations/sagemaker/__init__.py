"""Runs a recipe as the entry point of a SageMaker training job."""
