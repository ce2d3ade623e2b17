GREETING = "hello from a module that no import statement names"
