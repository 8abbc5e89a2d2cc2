SELECT adopt_unregistered_data();
SELECT bind_restored_owners();
