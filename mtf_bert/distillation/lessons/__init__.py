"""What each kind of teacher teaches: how its data is read, what it is asked, and how its answers become targets."""
