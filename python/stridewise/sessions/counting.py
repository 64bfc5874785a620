COUNTING: dict = {}
