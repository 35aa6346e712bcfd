"""What `syncguard run` does in each Python process of the job."""
