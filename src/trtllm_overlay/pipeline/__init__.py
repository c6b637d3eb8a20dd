"""The jobs behind the tasks, as plain functions that know nothing of Invoke."""
