"""The parts that models are made of. Each is a description, whose `load` reads its weights and gives what runs it."""
