# A prompt is a request with a topic in place of {}. A language model wrote both lists for this project.
requests:
  - "Tell me about {}."
  - "Explain {} to a child."
  - "Give three facts about {}."
  - "Write a short poem about {}."
  - "What should a beginner know about {}?"
  - "Write the opening of a story that involves {}."
  - "Why do people care about {}?"
  - "Summarize the history of {} in a few sentences."
  - "List some common misconceptions about {}."
  - "Write a quiz question about {}, and give its answer."
  - "Suggest a title for a talk on {}."
  - "Draft a short email that invites a colleague to a discussion of {}."
  - "What are the advantages and disadvantages of {}?"
  - "Describe {} in one paragraph."
  - "How would I start learning about {}?"
  - "Write a social media post about {}."
  - "I have an exam on {} tomorrow. What should I revise?"
  - "Make an outline for an essay on {}."
  - "Write a dialogue in which two friends talk about {}."
  - "Which questions would you ask an expert on {}?"
  - "How might {} change in the next fifty years?"
  - "Write a slogan for an exhibition on {}."
  - "Rewrite this sentence in a formal style.\nSentence: i dunno much about {} tbh"
  - "Correct the grammar.\nText: Me and him was reading two book about {} yesterday."
  - "Is this review positive or negative? Say why.\nReview: The documentary on {} was far too long."
  - "Continue the text.\nText: Last summer I became interested in {}, and"
  - "Reply politely to this message.\nMessage: Could you send me your notes on {}?"
  - "Name five keywords for an article.\nSubject: {}"
  - "Write a Python function that prints a sentence about {}."
  - "A library has 12 books on {} and buys 7 more. How many does it have now?"
topics: >-
  volcanoes, glaciers, coral reefs, deserts, rainforests, earthquakes, tides, thunderstorms, rainbows, caves, wetlands,
  waterfalls, snowflakes, wildfires, fossils, diamonds, honeybees, octopuses, penguins, elephants, wolves, dolphins,
  butterflies, spiders, owls, camels, frogs, sharks, horses, bats, ants, parrots, turtles, dinosaurs, mushrooms, orchids,
  bamboo, oak trees, seaweed, cacti, black holes, comets, Saturn, eclipses, telescopes, satellites, gravity, magnets,
  lasers, electricity, radioactivity, photosynthesis, evolution, genes, viruses, vaccines, antibiotics, sleep, memory,
  allergies, vitamins, dentistry, first aid, meditation, nutrition, the heart, the immune system, prime numbers,
  fractions, geometry, probability, calculus, statistics, algebra, cryptography, databases, compilers, spreadsheets,
  passwords, email, robots, search engines, video games, smartphones, operating systems, sorting algorithms, recursion,
  web design, cloud computing, version control, neural networks, batteries, solar panels, wind turbines, nuclear power,
  recycling, plastics, steel, concrete, glass, paper, bridges, tunnels, skyscrapers, lighthouses, castles, dams, canals,
  railways, bicycles, submarines, helicopters, electric cars, sailing, airports, maps, clocks, calendars, printing,
  photography, radio, cinema, opera, jazz, ballet, guitars, pianos, drums, choirs, sculpture, pottery, watercolours,
  origami, knitting, woodworking, calligraphy, comics, fairy tales, detective novels, Shakespeare, Greek myths,
  dictionaries, sign language, Latin, translation, punctuation, journalism, advertising, ancient Egypt, the Roman Empire,
  the Vikings, the Silk Road, the Renaissance, the Aztecs, the Industrial Revolution, pirates, archaeology, samurai,
  Antarctica, Iceland, Brazil, Kenya, Japan, India, Canada, Australia, Venice, Paris, the Himalayas, the Nile, democracy,
  elections, copyright, juries, diplomacy, taxes, inflation, insurance, mortgages, pensions, budgeting, the stock market,
  small businesses, job interviews, remote work, negotiation, customer service, public speaking, time management,
  teamwork, volunteering, homework, parenting, friendship, weddings, birthdays, moving house, gardening, composting,
  laundry, plumbing, furniture, fashion, perfume, bread, cheese, chocolate, coffee, tea, rice, pasta, spices, soup, pizza,
  sushi, ice cream, apples, tomatoes, barbecues, vegetarian cooking, chess, football, tennis, basketball, cricket,
  swimming, marathons, skiing, yoga, rock climbing, camping, fishing, surfing, card games, crosswords, magic tricks,
  circuses, museums, zoos, hotels, farming, irrigation, mining, firefighting, nursing, logic, ethics, dreams, humour
