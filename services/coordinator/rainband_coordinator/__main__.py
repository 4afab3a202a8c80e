from rainband_coordinator.main import main

if __name__ == "__main__":
    main()
