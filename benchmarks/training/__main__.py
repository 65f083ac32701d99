from benchmarks.training.stock import main

if __name__ == "__main__":
    main()
