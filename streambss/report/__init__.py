"""The summary of a job, and the HTML report that shows it."""
