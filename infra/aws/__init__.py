"""Everything that talks to AWS. Imported only by jobs that use it, as boto3 is slow to load."""
