from rainband_worker.main import main

if __name__ == "__main__":
    main()
